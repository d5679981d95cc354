find_package(ZLIB REQUIRED)
target_sources(warmalloc_objects PRIVATE line_reader.cc output_file.cc reader.cc recorder.cc steps.cc table_reader.cc
                                         trace_builder.cc)
target_link_libraries(warmalloc_objects PUBLIC ZLIB::ZLIB absl::flat_hash_set)

if(EXISTS ${PROJECT_SOURCE_DIR}/src/allocator/core.h AND EXISTS ${PROJECT_SOURCE_DIR}/src/device/cuda_stream.h)
  target_sources(warmalloc_objects PRIVATE replay.cc replay_device.cc)
  if(NOT DEFINED WARMALLOC_BUILD_PROGRAMS OR WARMALLOC_BUILD_PROGRAMS)
    add_subdirectory(program)
  endif()
endif()
