cmake_minimum_required(VERSION 3.25)
project(warmalloc VERSION 0.1.0 LANGUAGES CXX)

option(WARMALLOC_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(WARMALLOC_BUILD_BENCHMARKS "Build the benchmarks" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wall$<SEMICOLON>-Wextra$<SEMICOLON>-Wshadow>)

find_package(absl REQUIRED)
find_package(Threads REQUIRED)
find_package(CUDAToolkit 12)

add_subdirectory(src)
if(WARMALLOC_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(WARMALLOC_BUILD_BENCHMARKS)
  add_subdirectory(bench)
endif()
