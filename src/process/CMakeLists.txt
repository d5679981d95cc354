target_sources(warmalloc_objects PRIVATE c_api.cc nccl.cc onnxruntime.cc process.cc registry.cc settings.cc sleep.cc)
