# Lays the package out under BUILD/python, for PYTHONPATH. It is made of links, so edits show without a build.
set(package ${PROJECT_BINARY_DIR}/python/warmalloc)
set_target_properties(warmalloc_python PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package}/bin ${package}/lib)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/include ${package}/include SYMBOLIC)
file(CREATE_LINK ${cuda_version_file} ${package}/cuda-version SYMBOLIC)

file(GLOB entries RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/warmalloc CONFIGURE_DEPENDS warmalloc/*)
list(REMOVE_ITEM entries __pycache__)
foreach(entry ${entries})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/warmalloc/${entry} ${package}/${entry} SYMBOLIC)
endforeach()

# The entry point of pyproject.toml, so that WARMALLOC_ENABLE works here too.
set(metadata ${PROJECT_BINARY_DIR}/python/warmalloc.dist-info)
file(WRITE ${metadata}/METADATA "Metadata-Version: 2.1\nName: warmalloc\nVersion: ${PROJECT_VERSION}\n")
file(WRITE ${metadata}/entry_points.txt "[torch.backends]\nwarmalloc = warmalloc._launch:attach_if_enabled\n")

set(link ${CMAKE_COMMAND} -E create_symlink)
add_custom_command(TARGET warmalloc_python POST_BUILD
                   COMMAND ${link} $<TARGET_FILE:warmalloc> ${package}/lib/libwarmalloc.so)
foreach(program ${programs})
  add_custom_command(TARGET warmalloc_python POST_BUILD
                     COMMAND ${link} $<TARGET_FILE:${program}> ${package}/bin/${program})
endforeach()
