//! Properties of the control file's parser, and a seeded mutation fuzzer. `SPILLFS_FUZZ_LINES` lengthens that.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use proptest::prelude::*;

use super::super::lines::{LONGEST_LINE, Lines};
use super::super::reply;
use super::*;
use crate::base::text::quoted;

fn hinted(line: &[u8]) -> (PathBuf, Span) {
    match parse(line).1 {
        Ok(Command::Hint { target: Target::Path(given), span, .. }) => (given.path, span),
        other => panic!("{other:?}"),
    }
}

fn lines_of(writes: &[&[u8]]) -> Vec<Option<Vec<u8>>> {
    let (mut lines, mut found) = (Lines::default(), Vec::new());
    for mut bytes in writes.iter().copied() {
        while !bytes.is_empty() {
            found.extend(lines.feed(&mut bytes).map(Result::ok));
        }
    }
    found
}

#[test]
fn takes_lines_as_people_type_them() {
    for line in [
        "pin a  b.swp offset=1M length=4k",
        "PIN\tOffset=1048576   a  b.swp  LENGTH=4096",
        r#"pin length=4K "a  b.swp" offset=1m"#,
        "pin a  b.swp offset=1 MiB length=4 k # offset=2M",
        r#"pin offset=1M length=4K "a  b.swp" #the first"#,
    ] {
        assert_eq!(hinted(line.as_bytes()), ("a  b.swp".into(), 1 << 20..(1 << 20) + 4096), "{line}");
    }
    assert_eq!(hinted(b"evict lr=0.1/x").0, PathBuf::from("lr=0.1/x"));
}

fn typo(operand: &str) -> Option<String> {
    match parse(format!("pin {operand}").as_bytes()).1 {
        Ok(Command::Hint { target: Target::Path(given), .. }) => given.typo,
        other => panic!("{operand}: {other:?}"),
    }
}

#[test]
fn a_bare_path_that_swallowed_something_is_doubted() {
    for (operand, cause) in [
        ("w ofset=4K", "write offset="),
        ("ofset=4K w", "write offset="),
        ("w size=4K", "key=value"),
        ("w offset = 4K", "write offset="),
        ("w offset =4K", "write offset="),
        ("w OFFSET 4K", "write offset="),
        ("w --offset 4096", "write offset="),
        ("w offset:4K", "write offset="),
        ("w,offset=4K", "write offset="),
        ("w prio=high", "write priority="),
        ("prio=high", "write priority="),
        ("w high", "value"),
        ("w 64M", "value"),
        ("'w'", "double quotes"),
        ("“w”", "double quotes"),
        ("length=64 MiB w", "unit"),
        ("w # the weights", "comment"),
        ("w #weights", "comment"),
    ] {
        assert!(typo(operand).is_some_and(|typo| typo.contains(cause)), "{operand}: {:?}", typo(operand));
    }
    for operand in
        ["w", "layer 0", "block 3", "my run/lr=0.1/x", "step=100.pt", "12:30 log", "a#b", "length=4 k", r#""w high""#]
    {
        assert_eq!(typo(operand), None, "{operand}");
    }
}

#[test]
fn refusals_name_their_cause_and_keep_the_ticket() {
    for (line, cause) in [
        ("frobnicate", "'frobnicate' is not a command"),
        ("prefetch", "needs a path"),
        ("prefetch a buffer=1", "takes no buffer="),
        ("prefetch a offset=x", "not a size"),
        ("prefetch a offset=1 offset=2", "given twice"),
        ("prefetch a offset=1 b", "'b' is neither"),
        (r#"prefetch "a"#, "not closed"),
        (r#"prefetch "\q""#, "backslash"),
        (r#"prefetch "\x00""#, "zero byte"),
        ("read a", "needs buffer="),
        ("read a buffer=1 depth=0", "depth="),
        ("read a fd=3 buffer=1", "does not take 'a'"),
        ("hello version=2", "version 1"),
        ("register-gpu device=0 handle=00", "128 hex digits"),
    ] {
        let (verb, rest) = line.split_once(' ').unwrap_or((line, ""));
        let (ticket, command) = parse(format!("{verb} ticket=9 {rest}").as_bytes());
        let message = command.unwrap_err().to_string();
        assert!(message.contains(cause) && ticket == Some(9), "{line}: {message}");
    }
}

#[test]
fn an_overlong_line_is_refused_once_and_at_once() {
    let long = vec![b'x'; LONGEST_LINE + 1];
    assert_eq!(lines_of(&[&long]), [None]);
    assert_eq!(lines_of(&[&long, &long, b"\nnext\n"]), [None, Some(b"next".into())]);
}

proptest! {
    #[test]
    fn any_path_survives_quoting(path in prop::collection::vec(1..=255u8, 1..200)) {
        let path = OsStr::from_bytes(&path);
        prop_assert_eq!(hinted(format!("flush {}", quoted(path)).as_bytes()).0, PathBuf::from(path));
    }

    #[test]
    fn where_writes_end_makes_no_difference(text in "[ab\n\r]{0,60}", cut in 0..60usize) {
        let (first, second) = text.as_bytes().split_at(cut.min(text.len()));
        prop_assert_eq!(lines_of(&[first, second]), lines_of(&[text.as_bytes()]));
    }
}

#[test]
fn mutated_lines_get_one_line_of_reply() {
    let gpu = format!("register-gpu device=GPU-{} handle={}", "a0".repeat(16), "5f".repeat(64));
    let seeds = [
        r#"write "a \x41\n" buffer=1 at=4k offset=9223372036854775807 length=1.5M block=8k depth=2 refill=batch"#,
        "pin a b offset=8191P length=8191P ticket=18446744073709551615",
        "label é kind=x priority=low",
        "step 7",
        "stage forward",
        &gpu,
    ];
    let (mut rng, mut accepted) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..std::env::var("SPILLFS_FUZZ_LINES").map_or(200_000, |count| count.parse().unwrap()) {
        let mut line = seeds[rng.usize(..seeds.len())].as_bytes().to_vec();
        for _ in 0..rng.u8(1..5) {
            let (at, donor) = (rng.usize(..=line.len()), seeds[rng.usize(..seeds.len())].as_bytes());
            let (end, from) = ((at + rng.usize(..6)).min(line.len()), rng.usize(..donor.len()));
            let graft = if rng.bool() {
                vec![rng.u8(..)]
            } else {
                donor[from..].iter().take(rng.usize(..12)).copied().collect()
            };
            line.splice(at..end, graft);
        }
        let outcome = parse(&line).1.map(|_| reply::Fields::default());
        accepted += usize::from(outcome.is_ok());
        let text = reply::line(1, &outcome);
        assert!(text.len() < 4096 && !text.contains(char::is_control), "{text}");
    }
    assert!(accepted > 0, "the fuzzer never got past the first check");
}
