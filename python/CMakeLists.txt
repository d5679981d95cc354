find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir OUTPUT_VARIABLE pybind11_hint
                OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(pybind11 3 CONFIG QUIET HINTS ${pybind11_hint})
if(NOT pybind11_FOUND)
  message(FATAL_ERROR "The Python package needs pybind11 3: ${Python_EXECUTABLE} -m pip install pybind11")
endif()

pybind11_add_module(warmalloc_python NO_EXTRAS bindings/module.cc)
set_target_properties(warmalloc_python PROPERTIES OUTPUT_NAME _core)
target_compile_definitions(warmalloc_python PRIVATE WARMALLOC_PACKAGE_VERSION="${PROJECT_VERSION}")
# The shared library, never its objects: the process-wide allocators must exist once.
target_link_libraries(warmalloc_python PRIVATE warmalloc::warmalloc)

set(programs "")
foreach(program warmalloc-replay warmalloc-selftest)
  if(TARGET ${program})
    list(APPEND programs ${program})
  endif()
endforeach()

# install() compares this with PyTorch's, before the runtime is loaded.
set(cuda_version_file ${CMAKE_CURRENT_BINARY_DIR}/cuda-version)
if(CUDAToolkit_FOUND)
  file(WRITE ${cuda_version_file} ${CUDAToolkit_VERSION_MAJOR})
else()
  file(WRITE ${cuda_version_file} "")
endif()

if(SKBUILD)
  include(wheel.cmake)
else()
  include(build_tree.cmake)
endif()
