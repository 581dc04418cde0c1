# deploy/packages/build defines staged, npud_version and npud_release.

# The rpm of openEuler 20.03, Kylin V10 and RHEL 8 must be able to read the package.
%global _rpmformat 4
%global _binary_payload w6.gzdio
%global _binary_filedigest_algorithm 8

%global _build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm
%global _buildhost localhost
%global use_source_date_epoch_as_buildtime 1
%global clamp_mtime_to_source_date_epoch 1
# The files are already stripped and compressed.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
# No other package may use these libraries in place of CANN's.
%global __provides_exclude_from ^/usr/lib/npud/
# The pkg-config file must not make a server install pkg-config.
%global __requires_exclude_from ^/usr/lib64/(pkgconfig|cmake)/

Name: npud
Version: %{npud_version}
Release: %{npud_release}
Summary: Per-node daemon for Huawei Ascend NPUs
License: NOASSERTION
Requires: systemd
Requires(post): systemd shadow-utils coreutils grep

%description
It owns the device contexts, and lets other processes allocate, copy, launch
kernels, signal and share device memory through it. It needs Huawei's driver
and CANN toolkit, except to serve simulated chips.

%install
cp -a "%{staged}/." "%{buildroot}"
# rpm finds the dependencies only of executable files.
find "%{buildroot}" -type f -name 'libnpud*.so*' -exec chmod 755 {} +

%post -f %{_sourcedir}/after-install

%preun -f %{_sourcedir}/before-removal

%postun -f %{_sourcedir}/after-removal

%files
%dir /etc/npud
%config(noreplace) /etc/npud/npud.toml
%dir /etc/needrestart
%dir /etc/needrestart/conf.d
%config(noreplace) /etc/needrestart/conf.d/npud.conf
/usr/bin/npud
/usr/include/npud*
/usr/lib/npud
/usr/lib/systemd/system/npud*
/usr/lib/sysusers.d/npud.conf
/usr/lib/tmpfiles.d/npud.conf
/usr/lib64/libnpud*
/usr/lib64/cmake/npud
/usr/lib64/pkgconfig/npud.pc
/usr/share/bash-completion/completions/npud
/usr/share/fish/vendor_completions.d/npud.fish
/usr/share/npud
/usr/share/zsh/site-functions/_npud
%doc /usr/share/doc/npud
%doc /usr/share/man/man1/npud*
