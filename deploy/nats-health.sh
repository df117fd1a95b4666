#!/bin/sh
# The health check of a NATS container: nats-health.sh HOST:PORT STORE_FOLDER SERVER_PID
#
# After a write error, such as a full disk, the server takes no more writes to that stream until it is restarted. So
# once there is room again, this ends it, and Compose starts it again.
said=$({ printf 'GET /healthz HTTP/1.0\r\n\r\n'; sleep 1; } | nc -w 3 "${1%:*}" "${1##*:}")
case $said in
*'"status":"ok"'*) exit 0 ;;
*'write error'*)
    free_kb=$(df -Pk "$2" | awk 'NR == 2 { print $4 }')
    if [ "$free_kb" -ge 16384 ]; then kill "$3"; fi
    ;;
esac
echo "$said"
exit 1
