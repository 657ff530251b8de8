//! When a change is written out and committed. An event goes in and an action comes out, with no I/O.

/// Something that may end a change to a file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    /// A descriptor that can write was closed.
    Close(Closer),
    /// `fsync` or `msync`.
    Sync(Closer),
    /// A handle that can write has lost its last descriptor and mapping. Mapped writes may have come after the close.
    Release(Closer),
    /// A write transfer has ended, which counts like a write followed by `close`.
    TransferEnd,
    /// A `flush` or `sync` command, a draft that is to be published, or the unmount.
    Flush,
    /// A file that had no name is about to get one, so it must become as durable as `close` makes a named file.
    Naming,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Closer {
    /// The handle was a writer, and has just finished.
    Writer,
    Bystander,
}

/// The writers that have not finished their changes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unfinished {
    None,
    Appenders,
    Overwriters,
}

/// When dirty data must reach the drive.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Due {
    AtClose,
    /// Under lazy flush, and for a file that has no name and so cannot outlive the daemon.
    Later,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Write {
    Nothing,
    /// Only the event's own range. Of transfers that overwrite a file side by side, the last commits for all.
    OwnRange,
    /// All that is dirty, and then commit unless a writer is unfinished.
    All,
    /// Nothing now. Commit once the cache's own write-back has made the file clean.
    WhenIdle,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Action {
    pub write: Write,
    /// If the intent stays on record, put the size into it, so that a crash shows as an error and not as a short file.
    pub records_size: bool,
}

pub fn decide(event: Event, unfinished: Unfinished, due: Due) -> Action {
    let write = match (event, unfinished, due) {
        (Event::Sync(_) | Event::Flush, ..) => Write::All,
        // The unfinished writers commit the file when they close or sync it.
        (Event::Release(_) | Event::Naming, Unfinished::Appenders | Unfinished::Overwriters, _) => Write::Nothing,
        (Event::Release(_), _, Due::Later) => Write::WhenIdle,
        (.., Due::Later) => Write::Nothing,
        (Event::TransferEnd, Unfinished::Overwriters, _) => Write::OwnRange,
        (.., Due::AtClose) => Write::All,
    };
    let records_size = match event {
        Event::Close(closer) | Event::Release(closer) => closer == Closer::Writer || unfinished == Unfinished::None,
        Event::Sync(closer) => closer == Closer::Writer,
        Event::TransferEnd => true,
        Event::Flush | Event::Naming => false,
    };
    Action { write, records_size }
}

#[cfg(test)]
mod tests {
    use super::{Closer::*, Due::*, Event::*, *};

    #[test]
    fn each_event_has_its_action() {
        let (nobody, others) = (Unfinished::None, Unfinished::Overwriters);
        for (event, unfinished, due, write, records_size) in [
            (Close(Writer), nobody, AtClose, Write::All, true),
            (Close(Writer), nobody, Later, Write::Nothing, true),
            (Close(Bystander), others, AtClose, Write::All, false),
            (Sync(Bystander), others, Later, Write::All, false),
            (Release(Bystander), others, AtClose, Write::Nothing, false),
            (Release(Bystander), nobody, Later, Write::WhenIdle, true),
            (TransferEnd, others, AtClose, Write::OwnRange, true),
            (TransferEnd, Unfinished::Appenders, AtClose, Write::All, true),
            (Flush, others, Later, Write::All, false),
            (Naming, nobody, AtClose, Write::All, false),
            (Naming, others, AtClose, Write::Nothing, false),
        ] {
            assert_eq!(
                decide(event, unfinished, due),
                Action { write, records_size },
                "{event:?} {unfinished:?} {due:?}"
            );
        }
    }
}
