//! Why clients have taken a slower route. A client only names a cause, and the text comes from here, so no client can
//! forge a notice.

use std::collections::BTreeMap;

use crate::base::error::{Error, Result};
use crate::base::measure::Counter;
use crate::base::notices::Notices;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fallback {
    name: &'static str,
    notice: &'static str,
}

pub const NO_SESSION: Fallback = Fallback {
    name: "no-session",
    notice: "a client got no session on the control file, and may use file I/O instead; close sessions that are idle",
};
const ALL: [Fallback; 7] = [
    Fallback {
        name: "private-memory",
        notice: "a client used file I/O, since its memory is not shared with the daemon; \
                 allocate from spillfs.default_pool(), or give shared memory to spillfs.register()",
    },
    Fallback {
        name: "unreachable",
        notice: "a client used file I/O, since the daemon could not map its memory; the client's warning has the cause",
    },
    Fallback {
        name: "limit",
        notice: "a client used file I/O, since a limit on registered memory was reached; register fewer, larger buffers",
    },
    Fallback {
        name: "gpu-host-copy",
        notice: "a client copied GPU memory through the host, since the daemon's route failed; \
                 the client's warning has the cause",
    },
    Fallback {
        name: "pageable",
        notice: "a client's copies to and from a GPU block, since CUDA refused to page-lock its memory; \
                 raise its `ulimit -l`, or free host memory",
    },
    Fallback {
        name: "unaligned",
        notice: "a transfer was copied through the cache, since its address and its offset in the file do not line up; \
             keep both multiples of 4096",
    },
    NO_SESSION,
];

impl Fallback {
    pub fn named(name: &[u8]) -> Result<Self> {
        let known = ALL.into_iter().find(|known| name.eq_ignore_ascii_case(known.name.as_bytes()));
        known.ok_or_else(|| Error::invalid(format!("the causes are {}", ALL.map(|known| known.name).join(", "))))
    }
}

#[derive(Default)]
pub struct Fallbacks([Counter; ALL.len()]);

impl Fallbacks {
    pub fn note(&self, fallback: Fallback, notices: &Notices) {
        for (_, count) in ALL.iter().zip(&self.0).filter(|(known, _)| **known == fallback) {
            if count.get() == 0 {
                notices.add(fallback.notice.into());
            }
            count.add(1);
        }
    }

    pub fn counts(&self) -> BTreeMap<&'static str, u64> {
        ALL.iter().zip(&self.0).map(|(fallback, count)| (fallback.name, count.get())).collect()
    }
}
