include_guard()

# warmalloc_add_standin_test(NAME [VARIABLE=VALUE...] COMMAND ...) runs a command on the stand-in CUDA runtime.
function(warmalloc_add_standin_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" COMMAND)
  list(GET CUDAToolkit_INCLUDE_DIRS 0 headers)
  cmake_path(GET headers PARENT_PATH toolkit)
  add_test(NAME ${name} COMMAND ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/run ${test_COMMAND})
  set_property(TEST ${name} PROPERTY ENVIRONMENT CUDA_HOME=${toolkit} NULLGPU_LIBRARY_PATH=${CUDAToolkit_LIBRARY_DIR}
                                     ${test_UNPARSED_ARGUMENTS})
endfunction()
