add_library(softhca_cm STATIC
  addressing.cpp attributes.cpp connection.cpp event_channel.cpp interfaces.cpp lines.cpp manager.cpp multicast.cpp
  ports.cpp)
target_link_libraries(softhca_cm PUBLIC softhca_fabric)
