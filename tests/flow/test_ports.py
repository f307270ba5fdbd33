def test_shards_get_their_own_rendezvous_ports_unless_the_suite_sets_one(project):
    suite = """
        import os, pathlib, socket, time, pytest

        @pytest.mark.parametrize("rank", "ab")
        def test_rendezvous(rank):
            assert os.environ["PET_MASTER_PORT"] == "7"
            folder = pathlib.Path(os.environ["MEETING"])
            with socket.create_server(("127.0.0.1", int(os.environ["MASTER_PORT"]))):
                (folder / f"{rank}.bound").touch()
                while len(list(folder.glob("*.bound"))) < 2:
                    time.sleep(0.05)
        """
    env = {"MEETING": str(project.path), "PET_MASTER_PORT": "7"}
    project.suite("ranks", suite, shards=2, env=env, timeout={"test": "2m"})
    project.matrix("ranks")
    done = project.run("-j", "2")
    assert (done.code, done.json["counts"]) == (0, {"passed": 2}), done
