// Compiled once for each instruction set, with PYUQFAST_ISA as the namespace. The headers below use
// no standard containers or algorithms: the linker would merge those across the builds.
#include "cpu/kernels.h"

#include "cpu/attention.h"
#include "cpu/convolution.h"
#include "cpu/draw.h"
#include "cpu/elementwise.h"
#include "cpu/gradient.h"
#include "cpu/linear.h"
#include "cpu/logprobs.h"
#include "cpu/recurrence.h"

namespace pyuqfast::cpu::PYUQFAST_ISA {

extern const Kernels kernels = {logprobs, gradient, draw,     linear, expand, norm,     scale,
                                gate,     mix,      convolve, recur,  rotate, attention};

}  // namespace pyuqfast::cpu::PYUQFAST_ISA
