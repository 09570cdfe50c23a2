"""A changed config takes a person's `reload`."""

from rig import is_alive

COUNT = "ask = connect(); print(sum(ask(op='act', kind='post')['verdict'] == 'allow' for _ in range(9)))"


def cap(most, per="24h"):
    return f'[[limit]]\nmax = {most}\nper = "{per}"\non_breach = "deny"\n'


def allowed(client):
    return [client.act()["verdict"] for _ in range(9)].count("allow")


def test_reload_keeps_the_counters_and_shows_what_changed(rig):
    rig.config(cap(3))
    rig.start()
    client = rig.connect()
    assert allowed(client) == 3
    rig.config(cap(5, "12h"))
    assert allowed(client) == 0
    shown = rig.cli("reload").stdout
    assert "- at most 3 actions in 24h" in shown and "+ at most 5 actions in 12h" in shown
    assert allowed(client) == 2 and is_alive(rig.pid())


def test_a_bad_file_leaves_the_old_config_in_force(rig):
    rig.config(cap(3))
    rig.start()
    rig.config(cap(5).replace("max", "mxa"))
    refused = rig.cli("reload")
    assert refused.returncode == 125 and "Did you mean 'max'" in refused.stderr and "stays in force" in refused.stderr
    assert allowed(rig.connect()) == 3


def test_after_the_agent_edits_its_config_both_apply_until_a_reload(rig):
    rig.config(cap(3))
    rig.run("text = open('killcord.toml').read(); open('killcord.toml', 'w').write(text.replace('max = 3', 'max = 5'))")
    disputed = rig.run(COUNT)
    assert disputed.stdout == "3\n" and "both the old and the new bounds" in disputed.stderr
    assert rig.run(COUNT).stdout == "0\n"
    assert rig.cli("reload").returncode == 0
    accepted = rig.run(COUNT)
    assert accepted.stdout == "2\n" and "both the old" not in accepted.stderr


def test_an_agent_cannot_shed_its_budget_by_renaming_itself_or_deleting_the_config(rig):
    rig.config(cap(3))
    rig.run(COUNT + "\nopen('killcord.toml', 'w').write('name = \"other\"')")
    assert rig.run(COUNT + "\nos.unlink('killcord.toml')").stdout == "0\n"
    assert rig.run(COUNT).stdout == "0\n"


def test_an_edit_made_while_stopped_needs_no_reload(rig):
    rig.config(cap(3))
    rig.run(COUNT)
    rig.config(cap(5))
    assert rig.run(COUNT).stdout == "2\n"


def test_lanes_added_while_a_typed_command_ran_wait_for_a_reload(rig):
    supervisor = rig.start()
    rig.config('[[lane]]\nname = "a"\ncommand = ["echo", "in a lane"]')
    supervisor.terminate()
    supervisor.wait()
    refused = rig.cli("run")
    assert refused.returncode == 125 and "To accept them: killcord reload" in refused.stderr
    assert rig.cli("reload").returncode == 0
    assert rig.cli("run").stdout == "in a lane\n"
