if(EXISTS ${PROJECT_SOURCE_DIR}/src/allocator/core.h)
  target_sources(warmalloc_objects PRIVATE c_api.cc process.cc registry.cc settings.cc)
endif()
