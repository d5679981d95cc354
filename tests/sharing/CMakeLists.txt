warmalloc_add_test(sharing_test THREADED sharing_test.cc)

if(NOT CUDAToolkit_FOUND OR WARMALLOC_SANITIZERS)
  return()
endif()

enable_language(C)
add_executable(sharing_partner partner.c)
target_link_libraries(sharing_partner PRIVATE warmalloc::warmalloc CUDA::cudart)

add_executable(sharing_processes_test processes_test.cc)
add_dependencies(sharing_processes_test sharing_partner)
target_include_directories(sharing_processes_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_compile_definitions(sharing_processes_test PRIVATE PARTNER_PROGRAM="$<TARGET_FILE:sharing_partner>")
target_compile_options(sharing_processes_test PRIVATE $<$<CONFIG:Release>:-Og>)
target_link_libraries(sharing_processes_test PRIVATE warmalloc::warmalloc CUDA::cudart GTest::gmock GTest::gtest_main)

include(../standin/standin.cmake)
warmalloc_add_standin_test(sharing_between_processes_on_standin NULLGPU_MEMORY_GIB=8
                           NULLGPU_CARD=${CMAKE_CURRENT_BINARY_DIR} COMMAND $<TARGET_FILE:sharing_processes_test>)
