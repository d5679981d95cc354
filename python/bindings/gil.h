// Taking and releasing the GIL, safely in a daemon thread that outlives the interpreter.
//
// Before 3.14 Python unwinds such a thread when it asks for the GIL. That aborts the process inside a destructor or the
// C interface, so unlike pybind11's guards these park the thread, as later Pythons do.
#pragma once

#include <cxxabi.h>
#include <pybind11/pybind11.h>
#include <unistd.h>

namespace warmalloc::python {

template <typename Function>
auto park_if_python_exits(Function function) {
  try {
    return function();
  } catch (abi::__forced_unwind&) {
    for (;;) pause();
  }
}

// Python code may hand the GIL over at any point, so all of it is called through here.
inline pybind11::object call(pybind11::handle function, const pybind11::tuple& arguments,
                             const pybind11::dict& keywords = {}) {
  PyObject* result =
      park_if_python_exits([&] { return PyObject_Call(function.ptr(), arguments.ptr(), keywords.ptr()); });
  if (result == nullptr) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(result);
}

class ReleasedGil {
 public:
  ReleasedGil() : state_(PyEval_SaveThread()) {}
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil() {
    park_if_python_exits([this] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_;
};

class HeldGil {
 public:
  HeldGil() : state_(park_if_python_exits(PyGILState_Ensure)) {}
  HeldGil(const HeldGil&) = delete;
  HeldGil& operator=(const HeldGil&) = delete;
  ~HeldGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

// Every call into the library may wait, if only for a lock whose holder is in the driver.
using WithoutGil = pybind11::call_guard<ReleasedGil>;

}  // namespace warmalloc::python
