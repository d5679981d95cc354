warmalloc_add_test(planned_test REPLAY parity_test.cc tail_test.cc planned_test.cc)
target_compile_definitions(planned_test PRIVATE WARMALLOC_TRACES_DIR="${CMAKE_CURRENT_SOURCE_DIR}/traces")

# Only its name matters.
file(CONFIGURE OUTPUT fabric.cc CONTENT "")
add_library(fabric MODULE ${CMAKE_CURRENT_BINARY_DIR}/fabric.cc)
warmalloc_add_test(registration_cache_test registration_cache_test.cc)
target_compile_definitions(registration_cache_test PRIVATE WARMALLOC_FAKE_LIBFABRIC="$<TARGET_FILE:fabric>")
add_dependencies(registration_cache_test fabric)
