target_sources(
  warmalloc_objects
  PRIVATE device.cc
          no_cuda.cc
          simulator/calls.cc
          simulator/controls.cc
          simulator/memory.cc
          simulator/pools.cc
          simulator/resources.cc
          simulator/timeline.cc)
