find_package(ZLIB REQUIRED)
target_sources(warmalloc_objects PRIVATE line_reader.cc output_file.cc reader.cc recorder.cc replay.cc replay_device.cc
                                         steps.cc table_reader.cc trace_builder.cc)
target_link_libraries(warmalloc_objects PUBLIC ZLIB::ZLIB absl::flat_hash_set)

if(WARMALLOC_BUILD_PROGRAMS)
  add_subdirectory(program)
endif()
