# LIBRARY must export every function of HEADER, and nothing else.
execute_process(COMMAND ${NM} --dynamic --defined-only --format=posix ${LIBRARY} OUTPUT_VARIABLE symbols
                COMMAND_ERROR_IS_FATAL ANY)
string(REGEX REPLACE " [^\n]*" "" symbols "${symbols}")
string(REGEX MATCHALL "[^\n]+" exported "${symbols}")

file(READ ${HEADER} header)
string(REGEX MATCHALL "gemmsmith_[a-z0-9_]+\\(" declared "${header}")
string(REPLACE "(" "" declared "${declared}")

list(SORT exported)
list(SORT declared)
if(NOT exported STREQUAL declared)
    message(FATAL_ERROR "Exported: ${exported}\nDeclared: ${declared}")
endif()
