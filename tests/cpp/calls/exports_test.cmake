# LIBRARY must export every function of the C headers in the folder HEADERS, and nothing else.
execute_process(COMMAND ${NM} --dynamic --defined-only --format=posix ${LIBRARY} OUTPUT_VARIABLE symbols
                COMMAND_ERROR_IS_FATAL ANY)
string(REGEX REPLACE " [^\n]*" "" symbols "${symbols}")
string(REGEX MATCHALL "[^\n]+" exported "${symbols}")

file(GLOB headers ${HEADERS}/*.h)
foreach(header ${headers})
    file(READ ${header} text)
    string(APPEND texts "${text}")
endforeach()
string(REGEX MATCHALL "gemmsmith_[a-z0-9_]+\\(" declared "${texts}")
string(REPLACE "(" "" declared "${declared}")

list(SORT exported)
list(SORT declared)
if(NOT exported STREQUAL declared)
    message(FATAL_ERROR "Exported: ${exported}\nDeclared: ${declared}")
endif()
