//! The terminal's alternate screen, for a display that is redrawn.

use std::io::{self, Read, Write};

use console::{Term, truncate_str};
use rustix::termios::{self, LocalModes, OptionalActions, Termios};

/// Dropping this restores the terminal.
pub struct Screen {
    /// `None` if stdin is not a terminal.
    modes_before: Option<Termios>,
}

impl Screen {
    pub fn enter() -> io::Result<Self> {
        let screen = Self { modes_before: termios::tcgetattr(io::stdin()).ok() };
        if let Some(mut modes) = screen.modes_before.clone() {
            modes.local_modes -= LocalModes::ICANON | LocalModes::ECHO;
            termios::tcsetattr(io::stdin(), OptionalActions::Now, &modes)?;
        }
        // Switch to the alternate screen, and hide the cursor.
        send("\x1b[?1049h\x1b[?25l")?;
        Ok(screen)
    }

    /// Shows as much of `text` as fits. A line after an empty line is a table's header.
    pub fn draw(&self, text: &str) -> io::Result<()> {
        let (rows, columns) = Term::stdout().size();
        let (rows, columns) = (usize::from(rows).saturating_sub(1), usize::from(columns));
        let (mut frame, mut is_header) = ("\x1b[H".to_owned(), false);
        for line in text.lines().take(rows) {
            let style = if is_header { "\x1b[1m" } else { "" };
            frame += &format!("\x1b[K{style}{}\x1b[m\n", truncate_str(line, columns, "…"));
            is_header = line.is_empty();
        }
        let footer = match text.lines().count().saturating_sub(rows) {
            0 => "q quits".to_owned(),
            hidden => format!("q quits; {hidden} more lines do not fit"),
        };
        let footer = truncate_str(&footer, columns, "");
        send(&format!("{frame}\x1b[J\x1b[{};1H\x1b[2m{footer}\x1b[m", rows + 1))
    }

    /// Completes when q is pressed.
    pub async fn quit_key(&self) {
        let (pressed, key) = tokio::sync::oneshot::channel();
        if self.modes_before.is_some() {
            // tokio's own stdin would keep the process from ending until the next key.
            std::thread::spawn(move || {
                if io::stdin().lock().bytes().map_while(Result::ok).any(|key| b"qQ".contains(&key))
                {
                    let _ = pressed.send(());
                }
            });
        }
        if key.await.is_err() {
            std::future::pending().await
        }
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = send("\x1b[?25h\x1b[?1049l");
        if let Some(modes) = &self.modes_before {
            let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, modes);
        }
    }
}

fn send(text: &str) -> io::Result<()> {
    let mut output = io::stdout().lock();
    output.write_all(text.as_bytes()).and_then(|()| output.flush())
}
