# warmalloc_link_libtorch(TARGET) lets TARGET call warmalloc::install_in_libtorch(). It compiles the PyTorch plug-in
# against the libtorch that find_package(Torch) has found, since the allocator's interface changes with each release.
function(warmalloc_link_libtorch target)
  if(NOT TARGET c10_cuda OR NOT Torch_VERSION)
    message(FATAL_ERROR "warmalloc_link_libtorch needs a CUDA build of libtorch. Call find_package(Torch) first.")
  endif()
  if(Torch_VERSION VERSION_LESS 2.10 OR Torch_VERSION VERSION_GREATER_EQUAL 2.17)
    message(FATAL_ERROR "This warmalloc supports libtorch 2.10 to 2.16, not ${Torch_VERSION}.")
  endif()

  if(NOT TARGET warmalloc_libtorch)
    # Installed, the source lies beside this file.
    set(folder ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/libtorch)
    if(NOT EXISTS ${folder})
      set(folder ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../python/warmalloc/torch/csrc)
    endif()
    file(GLOB sources ${folder}/*.cc)
    math(EXPR release "${Torch_VERSION_MAJOR} * 100 + ${Torch_VERSION_MINOR}")

    # A target of its own, so that its C++20 is not forced on the caller's code.
    add_library(warmalloc_libtorch STATIC ${sources})
    set_target_properties(warmalloc_libtorch PROPERTIES CXX_STANDARD 20 POSITION_INDEPENDENT_CODE ON
                                                        CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
    target_compile_definitions(warmalloc_libtorch PRIVATE WARMALLOC_TORCH_VERSION=${release})
    target_link_libraries(warmalloc_libtorch PUBLIC warmalloc::warmalloc c10_cuda)
  endif()
  # Not target_link_libraries: it may not mix its two forms, and libtorch's manual uses the one without keywords.
  set_property(TARGET ${target} APPEND PROPERTY LINK_LIBRARIES warmalloc_libtorch)
  set_property(TARGET ${target} APPEND PROPERTY INTERFACE_LINK_LIBRARIES $<LINK_ONLY:warmalloc_libtorch>)
endfunction()
