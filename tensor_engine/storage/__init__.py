"""One interface to folders and object stores, through which the engine reads and writes files."""

from tensor_engine.storage import relay as relay  # Importing it registers a hook for forks.
from tensor_engine.storage.base import PENDING_PREFIX, NoListingError, Storage, Upload, checksum
from tensor_engine.storage.files import File, as_file
from tensor_engine.storage.local import FileStamp, LocalStorage
from tensor_engine.storage.locations import Location, StorageOptions, local_path, open_storage, zarr_store
from tensor_engine.storage.numbered_files import check_replaceable, whole_file_or_folder
from tensor_engine.storage.outputs import published, watcher, whole_file, whole_folder
from tensor_engine.storage.temporary import temporary_folder
from tensor_engine.storage.zarr_outputs import ZARR_ROOTS, new_zarr_group
