"""The positions in the short arrays of int64 through which Python and compiled loops share their state.

A *cursor* tells the loop `unpack_next` where it is among bit-packed entries. A *record* tells the loop `read_chunks`
where the blocks of a part lie in local files. A name in the plural has one number for the keys and one for the values.
"""

# A cursor has these numbers.
DONE = 0  # This many of the entries at hand have been unpacked.
TOTAL = 1  # This many entries are at hand.
BLOCK = 2  # A block has this many entries, unless it is the last.
LOW, LAST = 3, 4  # These are the least and the greatest key that is wanted.
BASES = 5  # The starts of the chunks count from these addresses.
TABLES = 7  # These are the addresses of the tables that have the start, the size and the checksum of each chunk.
RECORD = 9  # This is the address of a record from which more entries can be read, or 0.
UNPACKERS = 10  # These are the addresses of a compiled `unpack_frame`.
FRAMES = 12  # These are the addresses of the buffers that get each frame.
SIZES = 14  # A key and a value have this many bytes. The second is 0 if the entries have no values.
LINES = 16  # A value has this many numbers, each of which is packed in a line of its own.
SPANS = 17  # The keys and each line have a pair of numbers here: their next word, and the end of their chunk.
#: A value of up to this many numbers is packed in lines.
MAX_LINES = 4
CURSOR_LENGTH = SPANS + 2 * (1 + MAX_LINES)

# A record has these numbers.
READ_CHUNKS, CONFIRM = 0, 1  # These are the addresses of the compiled loops with those names.
OPEN, PREAD, CLOSE, FADVISE = 2, 3, 4, 5  # These are the addresses of the C library's functions. The last may be 0.
OPEN_FLAGS, WILL_NEED = 6, 7  # These are arguments for `open` and `posix_fadvise`.
PATHS = 8  # These are the addresses of the files' paths. They are equal if one file has both arrays.
INDEX_PATH, INDEX_START, INDEX_CHECKSUM = 10, 11, 12
INDEX = 13  # This is the address of the room for the index.
COUNT = 14  # The part has this many entries.
BUFFER, BUFFER_BYTES = 15, 16  # The chunks are read into this room.
NEXT = 17  # This is the number of the next block to read, or -1 until the index has been read.
STOP = 18  # No block from this one on has a wanted key.
OFFSETS = 19  # The next block begins here in each file.
CONFIRMED = 21  # This is room for the answer of `confirm`.
CHUNKS = 22  # This is room for the two tables of the chunks that were read last.
#: At most this many blocks are read at once.
BLOCKS_PER_READ = 48
RECORD_LENGTH = CHUNKS + 2 * 3 * BLOCKS_PER_READ
