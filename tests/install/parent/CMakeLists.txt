# A framework that builds its own Abseil, uses it itself, and vendors warmalloc with FetchContent.
cmake_minimum_required(VERSION 3.25)
project(framework LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(ABSL_PROPAGATE_CXX_STD ON)
add_subdirectory(${ABSEIL_SOURCE} abseil EXCLUDE_FROM_ALL SYSTEM)

include(FetchContent)
FetchContent_Declare(warmalloc SOURCE_DIR ${WARMALLOC_SOURCE})
FetchContent_MakeAvailable(warmalloc)

add_library(framework SHARED framework.cc)
target_link_libraries(framework PRIVATE warmalloc::warmalloc absl::strings)

add_executable(training_loop ../example/training_loop.cc)
target_link_libraries(training_loop PRIVATE warmalloc::warmalloc)
