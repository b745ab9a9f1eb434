// Python's objects as arguments. Only this folder sees Python. It checks every argument, so the
// kernels check none.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "cpu/kernels.h"
#include "tensor.h"

namespace py = pybind11;

namespace pyuqfast {

// A torch tensor as an argument. It keeps the tensor alive while a kernel runs without the GIL.
struct Argument : Tensor {
  py::object owner;
};

// Describes tensors through torch's Python interface, so that the build needs no torch. A decode
// step passes a thousand tensors, so the names are looked up once.
class TensorReader {
 public:
  bool read(py::handle tensor, Tensor& to) const {
    if (!PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr())))
      return false;
    const py::object dtype = tensor.attr(dtype_);
    const auto same = [&](const py::object& other) { return other.is(dtype); };
    to.element =
        Tensor::Element(std::find_if(dtypes_.begin(), dtypes_.end(), same) - dtypes_.begin());
    to.device = Tensor::kCpu;
    if (!tensor.attr(is_cpu_).cast<bool>()) {
      require(tensor.attr("is_cuda").cast<bool>(), "a tensor is neither on the CPU nor on CUDA");
      to.device = tensor.attr("get_device")().cast<int>();
    }
    const py::tuple shape = tensor.attr(shape_), strides = call(tensor, stride_);
    require(shape.size() <= Tensor::kMaxDims && strides.size() == shape.size(),
            "a tensor has too many dimensions");
    to.dims = static_cast<int>(shape.size());
    for (int d = 0; d < to.dims; ++d) {
      to.shape[d] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape.ptr(), d));
      to.strides[d] = PyLong_AsLongLong(PyTuple_GET_ITEM(strides.ptr(), d));
    }
    if (PyErr_Occurred()) throw py::error_already_set();
    to.data = reinterpret_cast<void*>(call(tensor, data_ptr_).cast<uintptr_t>());
    require(to.data || to.count() == 0, "a tensor came without its data");
    return true;
  }

 private:
  static py::object interned(const char* name) {
    return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(name));
  }

  static py::object call(py::handle tensor, py::handle method) {
    PyObject* result = PyObject_CallMethodNoArgs(tensor.ptr(), method.ptr());
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

  py::object torch_ = py::module_::import("torch"), tensor_type_ = torch_.attr("Tensor");
  // In the order of Tensor::Element.
  std::vector<py::object> dtypes_ = {torch_.attr("float32"), torch_.attr("bfloat16"),
                                     torch_.attr("float16"), torch_.attr("float64"),
                                     torch_.attr("int64"),   torch_.attr("uint8")};
  py::object dtype_ = interned("dtype"), is_cpu_ = interned("is_cpu"), shape_ = interned("shape"),
             stride_ = interned("stride"), data_ptr_ = interned("data_ptr");
};

}  // namespace pyuqfast

template <>
struct py::detail::type_caster<pyuqfast::Argument> {
  PYBIND11_TYPE_CASTER(pyuqfast::Argument, const_name("torch.Tensor"));

  bool load(handle source, bool) {
    using pyuqfast::TensorReader;
    PYBIND11_CONSTINIT static gil_safe_call_once_and_store<TensorReader> reader;
    reader.call_once_and_store_result([] { return TensorReader(); });
    value.owner = reinterpret_borrow<object>(source);
    return reader.get_stored().read(source, value);
  }
};

namespace pyuqfast {

using Optional = const std::optional<Argument>&;
using Indices = py::array_t<int64_t, py::array::c_style>;

inline const cpu::Kernels& kernels() { return *cpu::active_build().kernels; }

inline const Tensor* given(Optional tensor) { return tensor ? &*tensor : nullptr; }

inline void require_indices(const int64_t* indices, int64_t count, int64_t limit,
                            const char* message) {
  require(std::all_of(indices, indices + count, [&](int64_t i) { return i >= 0 && i < limit; }),
          message);
}

void bind_tree(py::module_& m);
void bind_decoder(py::module_& m);

}  // namespace pyuqfast
