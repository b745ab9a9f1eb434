#include <cstdlib>
#include <iterator>
#include <stdexcept>
#include <string>

#include "cpu/kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#define PYUQFAST_DECLARE_BUILD(name) \
  namespace name {                   \
  extern const Kernels kernels;      \
  }

namespace pyuqfast::cpu {

PYUQFAST_DECLARE_BUILD(baseline)

#ifdef __x86_64__

PYUQFAST_DECLARE_BUILD(avx2)
PYUQFAST_DECLARE_BUILD(avx_vnni)
PYUQFAST_DECLARE_BUILD(avx512bw)
PYUQFAST_DECLARE_BUILD(avx512_vnni)
PYUQFAST_DECLARE_BUILD(avx512_bf16)

Builds builds() {
  unsigned eax, ebx, ecx, edx;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c;
  constexpr unsigned kAvxVnniBit = 1 << 4;  // older compilers have no name for it
  const bool has_avx_vnni =
      has_avx2 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & kAvxVnniBit);
#ifdef PYUQFAST_EMULATE_AVX512
  const bool has_avx512 = has_avx2, has_vnni = has_avx2, has_bf16 = has_avx2;
#else
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  const bool has_bf16 = has_vnni && __builtin_cpu_supports("avx512bf16");
#endif
  static const Build all[] = {
      {"baseline", "baseline", false, true, &baseline::kernels},
      {"avx2", "avx2", false, has_avx2, &avx2::kernels},
      {"avx_vnni", "avx2", false, has_avx_vnni, &avx_vnni::kernels},
      {"avx512bw", "avx512", false, has_avx512, &avx512bw::kernels},
      {"avx512_vnni", "avx512", false, has_vnni, &avx512_vnni::kernels},
      {"avx512_bf16", "avx512", true, has_bf16, &avx512_bf16::kernels},
  };
  return {std::begin(all), std::end(all)};
}

#elif defined(__aarch64__)

PYUQFAST_DECLARE_BUILD(neon_dotprod)

Builds builds() {
#ifdef __linux__
  const bool has_dotprod = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
  const bool has_dotprod = true;  // as every Mac with an Arm processor has
#else
  const bool has_dotprod = false;
#endif
  static const Build all[] = {
      {"baseline", "baseline", false, true, &baseline::kernels},
      {"neon_dotprod", "baseline", false, has_dotprod, &neon_dotprod::kernels},
  };
  return {std::begin(all), std::end(all)};
}

#else

Builds builds() {
  static const Build all[] = {{"baseline", "baseline", false, true, &baseline::kernels}};
  return {std::begin(all), std::end(all)};
}

#endif

namespace {

// A build's own name chooses it. The name of a family that is no build's chooses its fastest.
const Build& choose_build() {
  const char* variable = std::getenv("PYUQFAST_CPU_ISA");
  const std::string wanted = variable ? variable : "";
  const Build* chosen = nullptr;
  std::string offered;
  for (const Build& build : builds()) {
    if (!build.supported) continue;
    if (wanted == build.name) return build;
    if (wanted.empty() || wanted == build.isa) chosen = &build;
    offered += (offered.empty() ? "" : ", ") + std::string(build.name);
  }
  if (!chosen) {
    throw std::invalid_argument("PYUQFAST_CPU_ISA is '" + wanted +
                                "', and this processor offers only " + offered + ".");
  }
  return *chosen;
}

}  // namespace

const Build& active_build() {
  static const Build& build = choose_build();
  return build;
}

}  // namespace pyuqfast::cpu
