# Packs a tree that is built already. Use `make rpm`, which defines the macros.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w6.gzdio
%global _rpmfilename %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm

Name: slurm-brood
Version: %{brood_version}
Release: 1.slurm%{slurm_version}%{?dist}
Summary: %{brood_summary}
License: MIT OR Apache-2.0
%{?slurm_requirement:Requires: %{slurm_requirement}}
Recommends: pmix

%description
%{brood_description}

%install
cp -a %{stage}/root/. %{buildroot}

%files -f %{stage}/files
%defattr(-,root,root,-)
