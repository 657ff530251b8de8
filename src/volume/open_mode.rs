//! What a file is opened for, and by whom.

#[derive(Clone, Copy, Default, PartialEq)]
pub enum AccessMode {
    /// For hints, and for transfers whose rights were checked on the client's own descriptor.
    #[default]
    None,
    Read,
    Execute,
    Write,
    ReadWrite,
    Append,
    ReadAppend,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Opener {
    /// The daemon, for itself or for a control command.
    #[default]
    Daemon,
    /// The daemon, for a file that gets its name once it is whole on the drives.
    Draft,
    /// The kernel may keep pages of the file while such a handle lasts.
    Kernel,
    /// The kernel, for an open with `O_DIRECT`.
    KernelDirect,
}

#[derive(Clone, Copy, Default)]
pub struct OpenMode {
    pub access: AccessMode,
    pub opener: Opener,
    /// The process whose accesses these are.
    pub client: u32,
}

impl OpenMode {
    pub fn of(access: AccessMode) -> Self {
        Self { access, ..Self::default() }
    }

    pub fn reads(self) -> bool {
        matches!(self.access, AccessMode::Read | AccessMode::Execute | AccessMode::ReadWrite | AccessMode::ReadAppend)
    }

    pub fn writes(self) -> bool {
        matches!(self.access, AccessMode::Write | AccessMode::ReadWrite) || self.appends()
    }

    pub fn appends(self) -> bool {
        matches!(self.access, AccessMode::Append | AccessMode::ReadAppend)
    }

    pub(super) fn is_by_kernel(self) -> bool {
        matches!(self.opener, Opener::Kernel | Opener::KernelDirect)
    }
}
