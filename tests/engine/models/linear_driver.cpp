// Multiplies a quantised weight and bfloat16 rows, on a processor that has no Python: `make
// test-arm` runs it under qemu. Its argument is the build that this processor should get.
//
// The input is a line of the format's name, the tokens, the outputs, the inputs and the width of
// FP8's scales. The bytes of the weight, of those scales and of the rows follow. The output is
// floats.
#include <cstring>
#include <iostream>
#include <string>
#include <vector>

#include "cpu/kernels.h"

namespace {

template <class T>
std::vector<T> read_values(int64_t count) {
  std::vector<T> values(count);
  std::cin.read(reinterpret_cast<char*>(values.data()), count * sizeof(T));
  return values;
}

}  // namespace

int main(int argc, char** argv) {
  using namespace pyuqfast;
  if (argc != 2 || std::strcmp(cpu::active_build().name, argv[1]) != 0) return 2;
  std::string name;
  int64_t tokens, outputs, inputs, scale_width;
  std::cin >> name >> tokens >> outputs >> inputs >> scale_width;
  std::cin.ignore();
  int format = 1;
  while (cpu::kBlockShapes[format].name != name) ++format;
  const cpu::BlockShape block = cpu::kBlockShapes[format];

  cpu::Matrix weight = {cpu::Format(format), nullptr, outputs, inputs,
                        inputs / block.size * block.bytes};
  weight.scale_width = scale_width;
  const int64_t scales_per_row = scale_width ? ceil_div(inputs, scale_width) : 0;
  const auto bytes = read_values<uint8_t>(outputs * weight.row_bytes);
  const auto scales = read_values<float>(outputs * scales_per_row);
  const auto rows = read_values<BFloat16>(tokens * inputs);
  weight.data = bytes.data();
  weight.apart = reinterpret_cast<const uint8_t*>(scales.data());
  weight.apart_row_bytes = scales_per_row * sizeof(float);

  std::vector<float> results(tokens * outputs);
  cpu::LinearCall call = {DType::kBFloat16,      tokens, rows.data(), 1, {}, false,
                          cpu::Activation::kNone};
  call.layers[0] = {weight, nullptr, {results.data(), outputs}, true};
  cpu::active_build().kernels->linear(&call, 1);
  std::cout.write(reinterpret_cast<const char*>(results.data()), results.size() * sizeof(float));
  return std::cin ? 0 : 1;
}
