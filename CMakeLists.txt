cmake_minimum_required(VERSION 3.25)
project(
  warmalloc
  VERSION 0.1.0
  DESCRIPTION "A caching GPU allocator that learns the training step"
  LANGUAGES CXX)

option(WARMALLOC_BUILD_PROGRAMS "Build warmalloc-replay and warmalloc-selftest" ${PROJECT_IS_TOP_LEVEL})
option(WARMALLOC_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(WARMALLOC_BUILD_BENCHMARKS "Build the benchmarks" OFF)
option(WARMALLOC_BUILD_FUZZERS "Build the fuzzers, which need Clang" OFF)
option(WARMALLOC_BUILD_PYTHON "Build the Python package" OFF)
option(WARMALLOC_WITH_CUDA "Use the CUDA Toolkit if one is found" ON)
set(WARMALLOC_SANITIZERS "" CACHE STRING "What to pass to -fsanitize=, such as address,undefined")

include(GNUInstallDirs)
include(cmake/compiler.cmake)

find_package(absl REQUIRED)
find_package(Threads REQUIRED)
if(WARMALLOC_WITH_CUDA)
  find_package(CUDAToolkit 12)
else()
  set(CUDAToolkit_FOUND FALSE) # An enclosing project may have found it.
endif()
if(NOT CUDAToolkit_FOUND)
  message(STATUS "warmalloc: building without CUDA, so with the simulated device alone")
endif()

add_subdirectory(src)
if(WARMALLOC_BUILD_PROGRAMS)
  add_subdirectory(tools/replay)
endif()
if(WARMALLOC_BUILD_PYTHON)
  add_subdirectory(python)
endif()
if(WARMALLOC_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(WARMALLOC_BUILD_BENCHMARKS)
  add_subdirectory(bench)
endif()
include(cmake/install.cmake)
