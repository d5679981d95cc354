// Letting other Python threads run while the library works.
#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

namespace warmalloc::python {

// Like pybind11::gil_scoped_release, but safe in a daemon thread that outlives the interpreter. Before 3.14 Python
// unwinds such a thread when it asks for the GIL, which aborts the process from inside a destructor.
class ReleasedGil {
 public:
  ReleasedGil() : state_(PyEval_SaveThread()) {}
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ReleasedGil(ReleasedGil&&) = delete;
  ReleasedGil& operator=(ReleasedGil&&) = delete;

  ~ReleasedGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) pause();
    }
  }

 private:
  PyThreadState* state_;
};

// Every call into the library may wait, if only for a lock whose holder is in the driver.
using WithoutGil = pybind11::call_guard<ReleasedGil>;

}  // namespace warmalloc::python
