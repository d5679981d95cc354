# `run` builds the stand-in by itself. This target only shows its sources to the linter and to editors.
if(CUDAToolkit_FOUND)
  file(GLOB sources CONFIGURE_DEPENDS src/*.cc)
  add_library(standin_sources OBJECT EXCLUDE_FROM_ALL ${sources})
  set_target_properties(standin_sources PROPERTIES CXX_STANDARD 17)
  target_include_directories(standin_sources SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
endif()
