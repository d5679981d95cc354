target_sources(warmalloc_objects PRIVATE output_file.cc recorder.cc)
target_link_libraries(warmalloc_objects PUBLIC ZLIB::ZLIB)
