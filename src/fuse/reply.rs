//! Answering requests.

use fuser::ReplyEmpty;

use crate::base::error::Result;

/// Gives the value, or answers the request with the error and returns.
macro_rules! or_reply {
    ($reply:ident, $result:expr) => {
        match $result {
            Ok(value) => value,
            Err(error) => return $reply.error(crate::base::error::Error::from(error).into()),
        }
    };
}
pub(super) use or_reply;

pub fn finish(reply: ReplyEmpty, result: Result<()>) {
    or_reply!(reply, result);
    reply.ok();
}
