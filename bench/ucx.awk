# Prints the nanoseconds per operation in the output of "ucx_perftest -f -v", or 0 if it has none.
# The first column is padded, and the last is the overall rate, in operations a second.
BEGIN { FS = "," }
/^ *[0-9]+,/ && $NF > 0 { time = 1e9 / $NF }
END { print time + 0 }
