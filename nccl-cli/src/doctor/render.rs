//! The report for people.

use super::devices::{Device, Runtime};
use super::host::Host;
use super::libraries::{Driver, Search};
use super::report::{Failure, How, Outcome, Report, Severity};
use crate::text::{self, bytes, counted, plain};

/// A larger table of peers would not fit on a line.
const MAX_TABLE_DEVICES: usize = 16;

#[derive(Default)]
struct Page(String);

impl Page {
    fn line(&mut self, label: &str, text: impl AsRef<str>) {
        self.0 += plain(&format!("  {label:<14} {}", text.as_ref())).trim_end();
        self.0.push('\n');
    }

    fn heading(&mut self, title: &str) {
        self.0 += &format!("\n{title}\n");
    }

    /// An error's own words are among the problems.
    fn failure(&mut self, label: &str, failure: &Failure, for_error: &str) {
        self.line(
            label,
            if failure.how == How::Error {
                for_error
            } else {
                &failure.message
            },
        );
        failure
            .log
            .iter()
            .for_each(|line| self.line("", format!("| {line}")));
    }

    fn driver(&mut self, driver: &Outcome<Driver>) {
        match driver {
            Outcome::Found(Driver {
                cuda: Some(cuda),
                version,
                ..
            }) => {
                let version = version.as_deref().unwrap_or("installed");
                self.line("driver", format!("{version}, for CUDA {cuda} and earlier"));
            }
            Outcome::Found(driver) if driver.installed => self.line("driver", "not usable"),
            Outcome::Found(_) => self.line("driver", "none"),
            Outcome::Failed(failure) => self.failure("driver", failure, &failure.message),
        }
    }

    fn library(&mut self, name: &str, search: &Search, driver: Option<&Driver>) {
        match &search.loaded {
            Outcome::Found(library) => {
                let built = library
                    .cuda
                    .filter(|cuda| cuda.to_string() != library.version);
                let built = built.map_or(String::new(), |cuda| format!(" for CUDA {cuda}"));
                let fit = match library.cuda.zip(driver.and_then(|driver| driver.cuda)) {
                    Some((cuda, driver)) if cuda.major > driver.major => ", too new for the driver",
                    Some(_) => ", fits the driver",
                    None => "",
                };
                self.line(
                    name,
                    format!("{}{built}{fit}: {}", library.version, library.path),
                );
            }
            Outcome::Failed(failure) => self.failure(name, failure, "not loaded"),
        }
        for (i, place) in search.places.iter().enumerate() {
            let holds = match (place.truncated.is_empty(), place.files.is_empty()) {
                (false, _) => ": has a copy that is cut short",
                (_, false) => ": has a copy",
                (_, true) => "",
            };
            self.line(
                if i == 0 { "  looks in" } else { "" },
                format!("{}{holds}", place.place),
            );
        }
    }

    fn devices(&mut self, runtime: &Runtime, nvlinks: &[[String; 2]]) {
        self.line("in use", &runtime.description);
        for (ordinal, device) in runtime.devices.iter().enumerate() {
            let position = device.position.as_ref();
            let parts = [
                device.name.clone(),
                device
                    .pci_bus_id
                    .as_ref()
                    .map(|address| format!("at {address}")),
                device
                    .compute_capability
                    .map(|(major, minor)| format!("compute {major}.{minor}")),
                device.memory.map(|memory| memory.to_string()),
                position
                    .and_then(|at| at.numa_node)
                    .map(|node| format!("NUMA node {node}")),
                position
                    .and_then(|at| at.lanes)
                    .map(|lanes| format!("x{}", lanes.used)),
            ];
            let parts: Vec<_> = parts.into_iter().flatten().collect();
            self.line(&format!("device {ordinal}"), parts.join(", "));
        }
        let count = runtime.devices.len();
        if !(2..=MAX_TABLE_DEVICES).contains(&count) {
            return;
        }
        self.line(
            "topology",
            String::from_iter((0..count).map(|to| format!("{to:<7}"))),
        );
        for (from, device) in runtime.devices.iter().enumerate() {
            let cell = |(to, peer)| {
                let way = if to == from {
                    "-"
                } else {
                    way(device, peer, nvlinks)
                };
                let access = if device.peers.contains(&to) { "+" } else { "" };
                format!("{:<7}", format!("{way}{access}"))
            };
            self.line(
                &format!("  from {from}"),
                String::from_iter(runtime.devices.iter().enumerate().map(cell)),
            );
        }
        self.line("", "+ peer access; NVL NVLink; PIX, PXB PCI switches; PHB, NODE one CPU; SYS two; ? unknown");
    }

    fn host(&mut self, host: &Host) {
        for interface in &host.interfaces {
            let speed = interface
                .megabits_per_second
                .map(|speed| format!(", {speed} Mb/s"));
            let state = match (interface.chosen, interface.up) {
                (true, _) => ", NCCL's choice",
                (_, false) => ", down",
                _ => "",
            };
            self.line(
                &interface.name,
                format!("{}{}{state}", interface.address, speed.unwrap_or_default()),
            );
        }
        for port in &host.rdma_ports {
            let state = if port.active { "active" } else { "down" };
            self.line(
                &port.name,
                format!("{}, {}, {state}", port.link_layer, port.rate),
            );
        }
        if host.rdma_ports.is_empty() {
            self.line("RDMA", "no InfiniBand or RoCE port");
        }
        if cfg!(target_os = "linux") {
            let shm = host.shared_memory.map(|memory| memory.to_string());
            self.line("/dev/shm", shm.unwrap_or("not usable".to_owned()));
            self.line(
                "locked memory",
                host.locked_memory.map_or("unlimited".to_owned(), bytes),
            );
            self.line(
                "open files",
                host.open_files
                    .map_or("unlimited".to_owned(), |n| n.to_string()),
            );
        }
        if !host.variables.is_empty() {
            self.heading("Variables");
        }
        for setting in &host.variables {
            let value = setting.value.as_deref().unwrap_or("(hidden)");
            let file = setting.file.as_ref().map(|file| format!("  (from {file})"));
            self.line(
                &format!("{}={value}{}", setting.name, file.unwrap_or_default()),
                "",
            );
        }
    }
}

fn way(from: &Device, to: &Device, nvlinks: &[[String; 2]]) -> &'static str {
    let holds = |pair: &[String; 2], device: &Device| {
        device
            .pci_bus_id
            .as_ref()
            .is_some_and(|own| pair.contains(&own.to_uppercase()))
    };
    match (&from.position, &to.position) {
        _ if nvlinks
            .iter()
            .any(|pair| holds(pair, from) && holds(pair, to)) =>
        {
            "NVL"
        }
        (Some(from), Some(to)) => from.path_to(to),
        _ => "?",
    }
}

pub fn text(report: &Report) -> String {
    let mut page = Page(format!(
        "nccl-rs {} on {}\n",
        env!("CARGO_PKG_VERSION"),
        report.hostname
    ));
    page.heading("Libraries");
    page.driver(&report.driver);
    page.library("libnccl", &report.nccl, report.driver.found());
    page.library("libcudart", &report.cudart, report.driver.found());

    page.heading("Runtime");
    match &report.runtime {
        Outcome::Found(runtime) => {
            let nvlinks = report.nvlinks.found().filter(|_| !runtime.emulated);
            page.devices(runtime, nvlinks.map_or(&[], Vec::as_slice));
        }
        Outcome::Failed(failure) => page.failure("in use", failure, "none"),
    }
    match &report.kernel {
        Outcome::Found(ran) => {
            let devices = counted(ran.devices, "device");
            page.line("test kernel", format!("loaded and ran on {devices}"));
        }
        Outcome::Failed(failure) => page.failure("test kernel", failure, "failed"),
    }
    page.heading("Host");
    match &report.host {
        Outcome::Found(host) => page.host(host),
        Outcome::Failed(failure) => page.failure("unknown", failure, &failure.message),
    }
    if !report.ranks.is_empty() {
        page.heading("Job");
    }
    for ranks in report.ranks.chunk_by(|a, b| a.hostname == b.hostname) {
        let numbers: Vec<_> = ranks.iter().map(|rank| rank.rank).collect();
        page.line(&text::ranks(&numbers), &ranks[0].hostname);
    }
    page.heading("All-reduce");
    match &report.all_reduce {
        Outcome::Found(passed) => {
            let (size, ranks) = (bytes(passed.bytes), counted(passed.ranks, "rank"));
            let times = format!(
                "init {:.3} s, first call {:.3} s",
                passed.init_seconds, passed.seconds
            );
            page.line(
                "passed",
                format!("{size} over {ranks}, every element right; {times}"),
            );
        }
        Outcome::Failed(failure) => page.failure("failed", failure, &failure.message),
    }

    if !report.problems.is_empty() {
        page.heading("Problems");
    }
    for problem in &report.problems {
        let label = match problem.severity {
            Severity::Error => "error",
            Severity::Warning => "warning",
            Severity::Note => "note",
        };
        let who = match problem.ranks.len() {
            count if count == 0 || count == report.ranks.len() => String::new(),
            _ => format!("{}: ", text::ranks(&problem.ranks)),
        };
        page.line(label, format!("{who}{}", problem.message));
        page.line("", format!("-> {}", problem.advice));
    }
    page.heading(match (report.ok, report.runtime.found()) {
        (false, _) => "The runtime does not work.",
        (true, Some(runtime)) if runtime.emulated => "The CPU emulator works. No GPU was used.",
        (true, _) => "NCCL works.",
    });
    page.0
}
