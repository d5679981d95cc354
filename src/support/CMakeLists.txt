target_sources(warmalloc_objects PRIVATE errors.cc format.cc log.cc names.cc)
