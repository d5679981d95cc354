find_package(GTest REQUIRED)
include(GoogleTest)

# warmalloc_add_test(NAME [THREADED] SOURCE...) makes one GoogleTest program, which can also include from src/ and
# tests/. THREADED marks those that start threads: the target threaded_tests and the label "threaded" select them.
add_custom_target(threaded_tests)
function(warmalloc_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test THREADED "" "")
  add_executable(${name} ${test_UNPARSED_ARGUMENTS})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name} PRIVATE warmalloc_objects GTest::gmock GTest::gtest_main)
  if(test_THREADED)
    add_dependencies(threaded_tests ${name})
    set(properties PROPERTIES LABELS threaded)
  endif()
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 ${properties})
endfunction()

# Optimising GoogleTest's macros further takes longer than running them.
add_compile_options($<$<AND:$<CONFIG:Release>,$<COMPILE_LANGUAGE:CXX>>:-O1>)

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite ${suites})
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
