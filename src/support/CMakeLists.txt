target_sources(warmalloc_objects PRIVATE errors.cc format.cc names.cc)
