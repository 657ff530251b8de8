//! The traces that tests/fixtures/record_traces.py recorded.

use std::time::Duration;

use crate::base::ranges::Span;

#[derive(Clone)]
pub struct Access {
    pub client: u32,
    pub name: String,
    pub span: Span,
    pub is_write: bool,
}

/// Accesses that were under way together, and the pause before them.
#[derive(Default)]
pub struct Batch {
    pub pause: Duration,
    pub accesses: Vec<Access>,
}

pub type Step = Vec<Batch>;

/// Offsets and sizes are divided by `scale`.
pub fn recorded(text: &str, scale: u64) -> Vec<Step> {
    let scaled = |bytes: &str| bytes.parse::<u64>().unwrap().div_ceil(scale);
    let step = |lines: &str| {
        let mut batches = vec![Batch::default()];
        for line in lines.lines() {
            match line.split(' ').collect::<Vec<_>>()[..] {
                ["pause", microseconds] => {
                    batches.push(Batch {
                        pause: Duration::from_micros(microseconds.parse().unwrap()),
                        accesses: Vec::new(),
                    });
                }
                [client, op, name, offset, size] => {
                    let span = scaled(offset)..scaled(offset) + scaled(size);
                    let access =
                        Access { client: client.parse().unwrap(), name: name.into(), span, is_write: op == "w" };
                    batches.last_mut().unwrap().accesses.push(access);
                }
                _ => panic!("{line}"),
            }
        }
        batches
    };
    text.split("step\n").skip(1).map(step).collect()
}
