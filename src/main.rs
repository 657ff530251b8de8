fn main() -> std::process::ExitCode {
    spillfs::run()
}
