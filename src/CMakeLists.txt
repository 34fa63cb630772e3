hostverbs_layer(os SOURCES address.cpp settings.cpp)

add_subdirectory(cli)
