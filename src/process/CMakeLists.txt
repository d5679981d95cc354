target_sources(warmalloc_objects PRIVATE c_api.cc nccl.cc process.cc registry.cc settings.cc)
