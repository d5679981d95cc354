# After `cmake --install`, find_package(warmalloc) gives warmalloc::warmalloc and needs no other package.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/warmalloc)

install(TARGETS warmalloc EXPORT warmalloc INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/warmalloc TYPE INCLUDE)
install(EXPORT warmalloc NAMESPACE warmalloc:: FILE warmalloc-config.cmake DESTINATION ${package_dir})
write_basic_package_version_file(warmalloc-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/warmalloc-config-version.cmake DESTINATION ${package_dir})

# A wheel has its own layout, and so its own search paths.
if(NOT SKBUILD)
  # The CUDA runtime is seldom where the loader looks. Building with the final path keeps CMake from padding it with
  # an empty entry, which would make the loader search the current folder.
  set_target_properties(warmalloc PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)
  file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  foreach(program warmalloc-replay warmalloc-selftest)
    if(TARGET ${program})
      set_target_properties(${program} PROPERTIES INSTALL_RPATH $ORIGIN/${bin_to_lib} INSTALL_RPATH_USE_LINK_PATH ON)
      install(TARGETS ${program})
    endif()
  endforeach()
endif()
