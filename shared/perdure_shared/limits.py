"""Every fixed bound. The ones that a deployment can change are in settings.py."""

MIB = 1024 * 1024

ID_LENGTH = 200
TENANT_LENGTH = 64
VALUE_BYTES = 32 * MIB
VALUE_WITH_FILES_BYTES = 44 * MIB  # 32 MiB of files in base64, and the rest
COMMAND_BYTES = 48 * MIB
VALUE_DEPTH = 100  # of nested lists and objects
METADATA_BYTES = 64 * 1024
SCHEMA_BYTES = 256 * 1024
SCHEMA_SECONDS = 3  # of CPU, to check a schema, or an answer against it
SCHEMA_MEMORY = 256 * MIB
ERROR_CHARACTERS = 8_000  # of a message, a traceback or a reason
DURATION_DAYS = 36_500

INLINE_COMMIT_BYTES = 512 * 1024  # past this, its largest events become payloads
HEADER_ROOM = 8 * 1024  # the server counts headers toward its payload limit; nats-py does not

SMALL_BYTES = 64 * 1024  # of an aggregate in memory; up to here, it never waits for room
LARGE_BYTES = 8 * MIB  # from here on, it shares a budget with the other large ones
WAITED_ON_BYTES = 256 * MIB  # of those between, that queries keep in memory

RECEIPTS_IN_MEMORY = 1_000  # the latest of one aggregate, at least; older ones are read from the log
SUBMISSIONS_IN_MEMORY = 200  # likewise, of those that have ended, and only within this much of the log:
SUBMISSION_BYTES_IN_MEMORY = 4 * MIB

FORBIDDEN_KEPT = 100  # refusals of strangers, in one aggregate's history
SCHEDULE_RECEIPTS = 20  # the latest, which each of its commits carries

COMMANDS_IN_FLIGHT = 256
COMMAND_BYTES_IN_FLIGHT = 96 * MIB
COMMANDS_IN_LINE = 2_000  # for one aggregate, behind the one that is being carried out
PAYLOAD_BYTES_IN_FLIGHT = 64 * MIB
QUERIES_IN_FLIGHT = 10_000
QUERIES_READING = 24  # the log, in one service
RELAYS_IN_FLIGHT = 256  # commits that one notifier is passing on
QUERY_WAIT_SECONDS = 30
PAGE_ITEMS = 1_000
THREADS = 1_024  # for sync functions, in one process
THREADS_OF_ITS_OWN = 16  # that a function gets even when others have all the rest

LEFTOVER_SECONDS = 600  # between looks for uploads that were cut off

OPEN_SECONDS = 60  # for an app's lifespan
CLOSE_SECONDS = 5  # for code that was cut off to end, and again for the lifespan to close

TAKEOVERS = 5  # in a row with no progress, which end the work as a crash loop
WATCHDOG_SECONDS = 10  # or the lease, if that is longer; what code may block the event loop for is counted in these
UNATTENDED_SECONDS = 600  # how long a lease outside user code is kept alive for a blocked event loop

STEPS_PER_RUN = 100_000
STEPS_AT_ONCE = 64
STEPS_PER_COMMIT = 200
OPEN_STEPS = 1_000  # of one run: begun, and not yet ended
PREDECESSORS = 100  # earlier runs that a child is compared with, after a restart above it
PREDECESSOR_LIVES = 1_000  # the first generations of each, and of the child that is compared with them
UNREAD_SIGNALS = 10_000
CARRIED_KEYS = 10_000  # the latest idempotency keys of a run, which all its later generations know
CARRIED_RECEIPTS = 1_000  # likewise
EMPTY_GENERATIONS = 1_000  # in a row, that continue before any step has ended
APPROVERS = 20
CHANGES_OF_A_CALL = 100  # edits by approvers
QUESTION_CHARACTERS = 20_000
WAITS_SHOWN = 50  # approvals, and questions, of one prompt or child in its parent's status
WAITS_BYTES = 256 * 1024

PENDING_SUBMISSIONS = 1_000  # of one conversation
CORRECTIONS = 2  # times that a model is asked to mend an invalid answer
REPLY_SECONDS = 3_600  # for one reply of a model
NAMED_REJECTIONS = 8  # of files, before one reply; after that, what to withhold is guessed
TOOLS_AT_ONCE = 32
ACTIONS_AT_ONCE = 32
HOOK_SECONDS = 60
HOOK_ATTEMPTS = 3
IDEMPOTENT_ATTEMPTS = 5
LEDGER_WAITERS = 500  # that one key wakes; any more look again now and then
LIMIT_WAITERS = 100_000  # for one limit or lock
LIMIT_AT_ONCE = 100_000
LIMIT_RATE = 100_000  # in one period
PRIORITY = 1_000  # either side of zero
LATE_RESULT_SECONDS = 3_600  # that an action which has timed out is left to return in
RESERVATION_SECONDS = 60  # of a budget's tokens, unless the model call renews it
NESTING_DEPTH = 32  # of children and sub-agents
CHUNK_SECONDS = 600  # that a streamed reply is kept for
CHUNK_BATCHES = 200_000
TURNS_SHOWN = 50  # in a chat that is loaded again
TURNS_SHOWN_BYTES = 8 * MIB
ABRIDGED_CHARACTERS = 100_000  # of each text in an abridged history
SIGNAL_SCHEMA_BYTES = 8 * 1024  # a larger one is not recorded with its wait
SHOWN_VALUE_BYTES = 256 * 1024  # of a tool's result, in a chat

NOTICE_CHARACTERS = 20_000
NOTICE_OUTPUT_BYTES = 256 * 1024
OUTBOX_DAYS = 30
OUTBOX_NOTICES = 10_000_000
SCHEDULE_BYTES = 256 * 1024  # of one that is made at run time; every tick stores it again
TICKS_AT_ONCE = 100
TICK_LATE_SECONDS = 60  # after which a tick counts as missed
