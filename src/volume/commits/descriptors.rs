//! Tells from the closes of an open file's descriptors whether its writer is done.

use parking_lot::Mutex;

const MOST_WRITING_PROCESSES: usize = 64;

#[derive(Default)]
pub struct Descriptors(Mutex<State>);

#[derive(Default)]
struct State {
    /// The processes that have written through the open file, and not closed it since.
    writing: Vec<u32>,
    /// A descriptor was closed since the last write.
    is_closed: bool,
}

impl Descriptors {
    pub fn note_writer(&self, process: u32) {
        let writing = &mut self.0.lock().writing;
        if !writing.contains(&process) && writing.len() < MOST_WRITING_PROCESSES {
            writing.push(process);
        }
    }

    pub fn note_write(&self) {
        self.0.lock().is_closed = false;
    }

    pub fn note_close(&self) {
        self.0.lock().is_closed = true;
    }

    /// Whether a close followed the last write. A handle that is dropped without one was cut off from its client, so
    /// its writer stays unfinished.
    pub fn is_closed(&self) -> bool {
        self.0.lock().is_closed
    }

    /// Whether a close by `process` finishes the writer. Processes may share a descriptor, so it does only once every
    /// process that wrote has closed. If this was the last close after all, the kernel's release follows and finishes
    /// the writer. `opener` is the process that opened the file.
    pub fn is_finished_by_close_of(&self, process: u32, opener: u32) -> bool {
        let writing = &mut self.0.lock().writing;
        let has_written = writing.contains(&process);
        writing.retain(|&other| other != process);
        writing.is_empty() && (has_written || process == opener)
    }
}
