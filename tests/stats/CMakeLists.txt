warmalloc_add_test(stats_test stats_test.cc)
target_compile_definitions(stats_test PRIVATE WARMALLOC_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
