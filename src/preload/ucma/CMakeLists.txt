target_sources(softhca_preload PRIVATE commands.cpp descriptors.cpp imports.cpp)
target_link_libraries(softhca_preload PRIVATE softhca_cm)
