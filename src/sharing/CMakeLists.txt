target_sources(warmalloc_objects PRIVATE connection.cc descriptor.cc exports.cc imports.cc mirror.cc protocol.cc server.cc
                                         socket.cc)
