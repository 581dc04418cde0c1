from support import allocated, eventually, run, start


def test_a_child_gets_an_error_and_harms_nothing(npud_daemon):
    output = run("""
        import gc
        client = npud.connect()
        device = client.device(0)
        buffer, stream = device.upload(b"mine", shareable=True), device.create_stream()
        mapping, team = buffer.attach(), device.join_team("team", 0, 1, 4096)
        tensor = mapping.tensor()
        view = np.from_dlpack(tensor)
        if os.fork() == 0:
            own = npud.connect()
            for use in [
                client.devices, buffer.read, mapping.read, team.barrier, tensor.numpy,
                lambda: stream.write(buffer, b"evil"), lambda: own.copy(buffer, b"evil"),
                lambda: own.device(0).allocate(4, shareable=True).attach(),
            ]:
                try:
                    use()
                except npud.ForkedError as error:
                    assert "fork" in str(error)
                    print("refused", end=" ")
            print(own.device(0).upload(b"own").read().tobytes().decode(), end=" ")
            with buffer, stream, team, mapping, client:
                pass
            del buffer, stream, team, mapping, client, device, tensor, view, use
            gc.collect()
            sys.exit()
        assert os.wait()[1] == 0
        team.barrier()
        assert mapping.lost(0) is None
        print(stream.read(buffer).result().tobytes().decode(), view.tobytes().decode())
    """)
    assert output == "refused " * 8 + "own mine mine"


def test_a_child_does_not_keep_its_parents_lease(client):
    program = """
        buffer = npud.connect().device(0).allocate(100)
        if os.fork() == 0:
            print("forked")
        sys.stdin.read()
    """
    with start(program) as parent:
        assert parent.stdout.readline() == "forked\n"
        assert allocated(client) == 100
        parent.kill()
        eventually(lambda: allocated(client) == 0)


def test_a_childs_view_works_until_its_parents_view_ends(npud_daemon):
    output = run("""
        mapping = npud.connect().device(0).upload(b"mine", shareable=True).attach()
        view, (reader, writer) = np.from_dlpack(mapping.tensor()), os.pipe()
        if os.fork() == 0:
            time.sleep(0.02)
            os.write(writer, view.tobytes())
            signal.alarm(30)
            while view[0]:
                time.sleep(0.001)
        print(os.read(reader, 4).decode(), end=" ")
        del view
        mapping.close()
        print(signal.Signals(os.WTERMSIG(os.wait()[1])).name)
    """)
    assert output == "mine SIGSEGV"
