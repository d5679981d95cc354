warmalloc_add_test(options_test options_test.cc)
target_compile_definitions(options_test PRIVATE WARMALLOC_OPTIONS_PAGE="${PROJECT_SOURCE_DIR}/docs/options.md")
