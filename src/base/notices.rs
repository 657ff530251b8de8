//! Fallbacks, each reported once with its fix.

use parking_lot::Mutex;

#[derive(Default)]
pub struct Notices(Mutex<Vec<String>>);

impl Notices {
    pub fn add(&self, text: String) {
        let mut seen = self.0.lock();
        if !seen.contains(&text) {
            tracing::warn!("{text}");
            seen.push(text);
        }
    }

    pub fn all(&self) -> Vec<String> {
        self.0.lock().clone()
    }
}
