# What the wheel holds besides Python source: the extension, the library, the headers and the programs,
# and copies of Abseil and of the CUDA runtime.

# A wheel cannot hold links, and a second copy of the library would have process-wide allocators of its own.
set_property(TARGET warmalloc PROPERTY VERSION)
set_property(TARGET warmalloc PROPERTY SOVERSION)

# NVIDIA's wheels come first because PyTorch loads the runtime from there, and the first copy loaded serves both.
set(search_path $ORIGIN/../lib $ORIGIN/../../nvidia/cu13/lib $ORIGIN/../../nvidia/cuda_runtime/lib)
set_target_properties(warmalloc ${programs} PROPERTIES INSTALL_RPATH "${search_path}" INSTALL_RPATH_USE_LINK_PATH OFF)
set_target_properties(warmalloc_python PROPERTIES INSTALL_RPATH $ORIGIN/lib)
# Unlike RUNPATH, RPATH is inherited. So Abseil's libraries find each other, and a conda Python keeps its own libstdc++.
foreach(target warmalloc warmalloc_python ${programs})
  target_link_options(${target} PRIVATE LINKER:--disable-new-dtags)
endforeach()

install(TARGETS warmalloc_python LIBRARY DESTINATION warmalloc COMPONENT python)
install(TARGETS warmalloc ${programs} RUNTIME_DEPENDENCY_SET bundled
        LIBRARY DESTINATION warmalloc/lib COMPONENT python
        RUNTIME DESTINATION warmalloc/bin COMPONENT python)
install(RUNTIME_DEPENDENCY_SET bundled PRE_INCLUDE_REGEXES "^libabsl_" PRE_EXCLUDE_REGEXES ".*"
        DIRECTORIES $<TARGET_FILE_DIR:absl::strings>
        LIBRARY DESTINATION warmalloc/lib COMPONENT python)
install(FILES ${cuda_version_file} DESTINATION warmalloc COMPONENT python)
# The runtime is off the search path: a framework that loads later may need a newer one. _paths.py tries it last.
if(CUDAToolkit_FOUND)
  get_target_property(runtime CUDA::cudart IMPORTED_LOCATION)
  file(REAL_PATH ${runtime} runtime)
  install(PROGRAMS ${runtime} DESTINATION warmalloc/lib/cuda RENAME libcudart.so.${CUDAToolkit_VERSION_MAJOR}
          COMPONENT python)
endif()
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include DESTINATION warmalloc COMPONENT python)
