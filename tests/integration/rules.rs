//! Rule files, from loading to reloading, and the commands that read them.
